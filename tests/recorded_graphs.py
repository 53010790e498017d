"""A CUDA graph's ways on a CPU, where there is none.

A capture runs the Python once and changes no tensor. A replay runs no Python: it makes the same ops
on the same memory, with the numbers that they had. What would wait for a GPU raises.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from compile_magic.fast.tensors import memory_id

WAITING = (
    *(torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default),
    *(torch.ops.aten.equal.default, torch.ops.aten.lift_fresh.default),
)


def frozen(tensor):
    """The same memory, whatever becomes of the tensor."""
    return tensor.data


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.before = [], {}

    def __torch_dispatch__(self, op, kinds, args=(), kwargs=None):
        if op in WAITING:
            raise RuntimeError("called a synchronizing CUDA operation")
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            memory = tensor.untyped_storage()
            if memory._cdata not in self.before:
                self.before[memory._cdata] = memory, memory.clone()
        given = tree_map_only(torch.Tensor, frozen, (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        # In inference mode an op such as reshape arrives whole, and may be a copy.
        is_a_copy = (
            op.is_view and torch.is_tensor(result) and memory_id(result) != memory_id(args[0])
        )
        is_only_a_view = (op.is_view and not is_a_copy) or torch.Tag.inplace_view in op.tags
        if op.namespace != "profiler" and not is_only_a_view:
            self.ops.append((op, *given, tree_map_only(torch.Tensor, frozen, result)))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, outputs in self.ops:
                made = op(*args, **kwargs)
                for old, new in zip(tree_leaves(outputs), tree_leaves(made), strict=False):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class RecordedGraphs:
    device_type = "cpu"
    is_available = staticmethod(lambda: True)

    @staticmethod
    def is_capturing():
        return isinstance(_get_current_dispatch_mode(), Recording)

    def take_turn(self, device):
        pass

    def capture(self, function, device, beside):
        graph = Recording()
        try:
            with torch.random.fork_rng([]), graph:
                return graph, function()
        finally:
            for memory, contents in graph.before.values():
                memory.copy_(contents)
            graph.before = {}
