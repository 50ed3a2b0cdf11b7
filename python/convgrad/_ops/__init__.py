"""The C calls as PyTorch operations: differentiable, traceable and batchable.

Plain tensors in eager mode go straight to C. Anything that PyTorch must see, such as a compiler's fake
tensors or vmap's batches, goes through the operators `torch.ops.convgrad.*`, which end in the same calls.
"""
