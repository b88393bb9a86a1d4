"""A program that sends torch's own handles, and needs one changed import between torch versions.

python torch_handles.py CONSUMERS_PYTHON
"""

import pickle
import subprocess
import sys

import torch


def produce(consumers_python: str) -> None:
    """Plain torch: this side is not changed."""
    x = torch.arange(4.0).cuda()
    storage = x.untyped_storage()
    device, handle, size, offset, counter, slot, event, needs_event = storage._share_cuda_()
    info = {
        "tensor_size": x.size(),
        "tensor_stride": x.stride(),
        "tensor_offset": x.storage_offset(),
        "storage_cls": type(storage),
        "dtype": x.dtype,
        "storage_device": device,
        "storage_handle": handle,
        "storage_size_bytes": size,
        "storage_offset_bytes": offset,
        "requires_grad": False,
        "ref_counter_handle": counter,
        "ref_counter_offset": slot,
        "event_handle": event,
        "event_sync_required": needs_event,
    }
    print(f"torch {torch.__version__} exported it", flush=True)
    subprocess.run([consumers_python, __file__], input=pickle.dumps(info), check=True)


def consume() -> None:
    # It was: from torch.multiprocessing.reductions import rebuild_cuda_tensor
    from cudashare.compat import rebuild_cuda_tensor

    x = rebuild_cuda_tensor(torch.Tensor, **pickle.load(sys.stdin.buffer))
    print(f"torch {torch.__version__} opened {x.tolist()}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        produce(sys.argv[1])
    elif sys.stdin.isatty():
        sys.exit(__doc__)
    else:
        consume()
