#!/bin/sh
# Runs each family of GPU kernels under compute-sanitizer's tools. The argument is the folder of the C tests.
set -eu
cd "$1"

# synccheck remembers the barriers of earlier kernels, which soon outnumber what it makes room for by itself.
check() {
    printf '==== %s: %s\n' "$tool" "$*"
    [ "$tool" != synccheck ] || set -- --num-cuda-barriers 512 "$@"
    compute-sanitizer --tool "$tool" --error-exitcode 1 "$@"
}

for tool in ${TOOLS:-memcheck racecheck synccheck}; do
    for pass in forward input weight; do
        check ./test_random engine=cuda kernel=gemm layer=aligned pass=$pass count=4
        CONVGRAD_GPU=mma check ./test_random engine=cuda kernel=gemm layer=aligned pass=$pass count=4
        check ./test_random engine=cuda kernel=head layer=head pass=$pass count=4
        check ./test_random engine=cuda kernel=depthwise layer=depthwise pass=$pass count=4 scale=5
        check ./test_random engine=cuda kernel=depthwise-sliding layer=depthwise layout=last pass=$pass count=4 scale=5
        check ./test_random engine=cuda kernel=depthwise-planes layer=planes layout=first pass=$pass count=4
    done
    # In pairs of blocks; with an edit, spread over the cells of a stride.
    check ./test_random engine=cuda kernel=gemm pass=weight type=bf16 n=16 c=728 k=728 size=14x14 taps=1 layout=last
    check ./test_random engine=cuda kernel=gemm pass=input type=bf16 n=3 c=72 k=40 size=15x14 taps=1 stride=2 layout=last \
        dy.scale=channel
    # With its terms split among blocks; a weight's rounding for that.
    check ./test_random engine=cuda kernel=gemm pass=forward type=bf16 n=1 c=72 k=40 size=3x6x7 taps=3 bias=1 plant=nan+inf
    check ./test_random engine=cuda pass=materialize x_layout=first y_layout=last type=f32 result_type=f16 n=3 c=520 size=3x3x3
    # Its blocks pack their own weights, and store runs of whole pixels.
    check ./test_random engine=cuda kernel=dense-image pass=input type=bf16 n=2 c=3 k=16 size=21x38 taps=3 stride=2 pad=1 \
        layout=last
    # With its depth taps stacked.
    check ./test_random engine=cuda kernel=dense-image pass=forward type=bf16 n=2 c=8 k=8 size=70x24x64 taps=3 pad=1
    check ./test_random engine=cuda kernel=depthwise-band layer=depthwise count=4 scale=5
    for kernel in dense-image dense-weight direct bias; do
        check ./test_random engine=cuda kernel=$kernel count=6 scale=4
    done
    check ./test_random engine=cuda kernel=gram pass=norms count=4 scale=5
    check ./test_together cuda 2
    check ./test_conv_norm cuda 2
    check ./test_packing cuda
    check ./test_rounding cuda
    check ./test_norm cuda
    NORM_TRIALS=8 check ./test_norm_groups cuda
done
