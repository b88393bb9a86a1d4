"""CUDA tensors in an mpi4py program, with any MPI build: mpiexec -n 2 python mpi_tensors.py"""

import torch
from mpi4py import MPI

import cudashare

comm = MPI.COMM_WORLD
device = "cuda" if torch.cuda.is_available() else "cpu"

# Any mpi4py call takes a tensor through a buffer.
gradient = torch.full((2,), comm.rank + 1.0).to(device)
with cudashare.mpi.buffer(gradient) as b:
    comm.Allreduce(MPI.IN_PLACE, b)

# Ranks on one GPU get one copy of the weights between them.
weights = torch.full((2,), 0.5).to(device) if comm.rank == 0 else None
weights = cudashare.mpi.bcast(weights, shared=True)

# On one node this goes from GPU to GPU. The receiver need not know its shape.
if comm.rank == 0:
    image = torch.ones(1200, 1920, 3).to(device)
    cudashare.mpi.send({"number": 7, "image": image}, dest=1)
elif comm.rank == 1:
    frame = cudashare.mpi.recv(source=0)
    print(
        f"On {frame['image'].device.type}: sum {gradient.tolist()}, frame {frame['number']} of "
        f"{tuple(frame['image'].shape)}, weights {weights.tolist()}"
    )
