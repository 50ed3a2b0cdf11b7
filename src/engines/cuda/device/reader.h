/* Describes a lazy operand to reader.cuh, and arranges its axes for speed. */
#ifndef CG_CUDA_DEVICE_READER_H
#define CG_CUDA_DEVICE_READER_H

#include "engines/cuda/device/index.h"
#include "engines/cuda/device/reader_args.h"
#include "engines/cuda/jit/kernel.h"

/* Puts the operand's five axes in the first five slots, each walked over its own extent. Adds what their
 * selections take to `shared_bytes`. */
void cg_reader_of(const cg_operand *operand, uint32_t *shared_bytes, cg_reader_args *reader);

/* Makes position i of the axis read entry i of `gather`, unless that chooses everything. */
void cg_reader_gather(cg_axis_args *axis, const cg_selection *gather);

/* Orders the slots from `first` on by falling target stride, joins those that memory allows, and leaves them
 * at the end. The last slot is never left unused. */
void cg_reader_simplify(cg_reader_args *reader, int first);

/* Sets every axis's steps to its length. */
void cg_reader_count_steps(cg_reader_args *reader);

/* Whether the source can be read along `slot`, or the target written, in aligned packets of `count`. */
bool cg_reader_reads_packets(const cg_reader_args *reader, const cg_view *source, int slot, int64_t count);
bool cg_reader_writes_packets(const cg_reader_args *reader, const cg_view *target, int slot, int64_t count);

/* Whether 32 bits hold all its offsets, with room for the steps that threads take beyond the end. */
bool cg_reader_is_narrow(const cg_reader_args *reader);

/* Defines TYPE, EDIT, SELECTS and NARROW. */
void cg_reader_define(const cg_reader_args *reader, cg_dtype dtype, cg_defines *defines);

#endif
