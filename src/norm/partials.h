/* A norm's sums, as a convolution's kernel leaves them: [channels][parts], at the start of its workspace. A
 * group norm has those for each sample. Both the host's C and the GPU's kernels include this file. */
#ifndef CG_NORM_PARTIALS_H
#define CG_NORM_PARTIALS_H

/* Statistics are the sums of x - centre and of its square, over `count` values whose mean is near `centre`.
 * Gradient sums are those of dy and of dy * (x - mean), with a centre of 0. Where one is not finite, the norm
 * sums that channel again. */
typedef struct cg_partial_sums {
    float first, second, centre, count;
} cg_partial_sums;

#endif
