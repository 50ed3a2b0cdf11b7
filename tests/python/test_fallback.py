"""The warning that a call falls back to a much slower kernel. It is given once, so each test is a process."""

import re

LOW_LIMIT = """
import re, warnings, numpy as np, convgrad as cg
x, tiny = np.ones((2, 16, 24, 24), np.float32), np.ones((2, 2, 4, 4), np.float32)
call = lambda x, function=lambda f, *args, **options: f(*args, **options), **options: function(
    cg.conv_weight_norms, x, (len(x[0]), len(x[0]), 3, 3), x, padding=1, **options
)
warnings.simplefilter("error")
call(x)
call(tiny, workspace_limit=0)
call(x, workspace_limit=0, engine="reference")
assert call(x, cg.explain, workspace_limit=0).engine == "reference"
out = np.zeros(2, np.float32)
try:
    call(x, workspace_limit=0, out=out)
except cg.PerformanceWarning as warning:
    advised = int(re.search(r"raise workspace_limit to (\\d+)", str(warning))[1])
assert not out.any()
assert call(x, cg.explain, workspace_limit=advised).engine == "cpu"

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for limit in (0, 0, 1):
        assert np.allclose(call(x, workspace_limit=limit), call(x, workspace_limit=advised))
for each in caught:
    print(each.filename, each.message)
"""


def test_a_low_limit_warns_once_with_a_limit_that_mends_it(python):
    assert re.fullmatch(
        r'<string> workspace_limit leaves this call to the kernel "reference".*\(1 MiB\)\n', python(LOW_LIMIT)
    )
