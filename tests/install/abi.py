"""Lists what a compiled program relies on in convgrad.h. To pin what a change has added:

python tests/install/abi.py > tests/install/abi.txt
"""

import os
import re
import shlex
import tempfile
from pathlib import Path

from commands import ROOT, run

CC = shlex.split(os.environ.get("CC", "cc"))
HEADER = ROOT / "include/convgrad.h"
TYPE_AND_REST = re.compile(r"((?:const )?\w+) (.*)")
CONSTANTS = ["CG_MAX_SPATIAL", "CG_MAX_RANK"]


def _code():
    """The header on one line, without comments and directives."""
    text = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    return " ".join(re.sub(r"^#(.*\\\n)*.*", "", text, flags=re.MULTILINE).split())


def _without_names(parameters):
    return ", ".join(re.sub(r"(?<=[ *])\w+$", "", each).strip() for each in parameters.split(", "))


def functions():
    """Each one's result and parameters, by its name."""
    found = re.findall(r"CG_API ([^(]*?)(\w+)\(([^)]*)\);", _code())
    assert len(found) == _code().count("CG_API")
    return {name: (result.strip(), _without_names(parameters)) for result, name, parameters in found}


def _measurements():
    """A line's text, and the C expression that ends it."""
    for name in CONSTANTS:
        yield f"constant {name} =", name
    for kind, name, body in re.findall(r"typedef (enum|struct) (\w+) \{(.*?)\}", _code()):
        grows = body.strip().startswith("size_t size;")
        yield f"{kind} {name}, {'so far ' if grows else ''}of size", f"sizeof({name})"
        if kind == "enum":
            for member in re.findall(r"\bCG_\w+", body):
                yield f"enum {name}: {member} =", member
            continue
        for declaration in body.split(";")[:-1]:
            type_name, declarators = TYPE_AND_REST.fullmatch(declaration.strip()).groups()
            for declarator in declarators.split(", "):
                field = re.search(r"\w+", declarator)[0]
                yield f"struct {name}: {type_name} {declarator} at", f"offsetof({name}, {field})"


def listing():
    lines = [f"function {name}({parameters}): {result}" for name, (result, parameters) in functions().items()]
    for result, name, parameters in re.findall(r"typedef ([^(;]*?) ?\(\*(\w+)\)\(([^)]*)\);", _code()):
        lines.append(f"callback {name}({_without_names(parameters)}): {result}")
    prints = "".join(f'printf("{text} %ld\\n", (long){value});\n' for text, value in _measurements())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "abi.c").write_text(f"#include <stdio.h>\nint main(void) {{\n{prints}}}\n")
        run(*CC, "-include", HEADER, "abi.c", "-o", "abi", cwd=folder)
        return lines + run("./abi", cwd=folder).splitlines()


if __name__ == "__main__":
    print("\n".join(listing()))
