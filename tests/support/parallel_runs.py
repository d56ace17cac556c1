"""What each rank of tests/frameworks/pytorch/test_distributed.py runs. It saves what it saw."""

import contextlib
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FSDPModule,
    FullyShardedDataParallel,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from gradlog import GradLogger
from gradlog.frameworks.pytorch.ranks import rendezvous
from gradlog.storage.sinks import Nowhere
from tests.support.heap import set_aside_heap
from tests.support.models import LR, loss_of, sgd
from tests.support.ranks import Collectives, caught_notices, join

STEPS = 3


def model():
    torch.manual_seed(0)
    # The last layer has one row, which leaves some ranks an empty shard.
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


@dataclass
class Job:
    net: nn.Module
    backward: object = None
    optimizer: object = None
    attached: nn.Module = None
    warm_up: object = None
    after_step: object = None
    reported: list = field(default_factory=list)
    data_seed: int = field(default_factory=dist.get_rank)


def ddp(inner=False):
    net = model()
    wrapped = DistributedDataParallel(net)

    def backward():
        with wrapped.no_sync():
            loss_of(wrapped).backward()
        loss_of(wrapped).backward()

    return Job(net, backward, attached=net if inner else wrapped)


def zero():
    job = ddp()
    job.optimizer = ZeroRedundancyOptimizer(job.net.parameters(), torch.optim.SGD, lr=LR)
    return job


def shard(net, mesh):
    for each in (net[0], net[2], net):
        fully_shard(each, mesh=mesh)
    return net


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def fsdp2():
    return Job(shard(model(), line()))


def fsdp2_at_the_root():
    net = fully_shard(model(), mesh=line())
    return Job(net, lambda: [(loss_of(net) / 40).backward() for _ in range(40)])


def split(net, mesh):
    return parallelize_module(net, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def tensor_parallel():
    return Job(split(model(), line()), data_seed=0)


def partial():
    """A replicated weight on sharded data, as in sequence parallelism, has a Partial gradient."""
    net, mesh = nn.Module(), line()
    net.gain = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Replicate()]))

    def backward():
        inputs = DTensor.from_local(torch.randn(3, 4), mesh, [Shard(0)])
        (inputs * net.gain).square().sum().full_tensor().backward()
        assert net.gain.grad.placements[0].is_partial()

    return Job(net, backward)


def uneven():
    job = fsdp2()

    def backward():
        loss_of(job.net).backward()
        if dist.get_rank() == 1:
            job.net[0].weight.grad = None

    job.backward = backward
    return job


def nan_on_one_rank():
    job, calls = fsdp2(), []

    def backward():
        loss_of(job.net).backward()
        calls.append(None)
        if dist.get_rank() == 1 and len(calls) == 3:
            job.net[2].weight.grad.to_local()[0, 0] = torch.nan

    job.backward = backward
    return job


def flushed_on_one_rank():
    """Passes with no update, then a flush on rank 0 alone, must not put the ranks out of step."""
    job = fsdp2()

    def warm_up(logger):
        for _ in range(2):
            job.net.zero_grad()
            loss_of(job.net).backward()
        if logger and dist.get_rank() == 0:
            logger.flush()

    job.warm_up = warm_up
    return job


def clipped(job):
    model = job.attached or job.net

    def backward():
        (loss := loss_of(model)).backward()
        norm = nn.utils.clip_grad_norm_(job.net.parameters(), 0.01)
        whole = norm.full_tensor() if isinstance(norm, DTensor) else norm
        job.reported.append((whole.item(), loss.item()))

    job.backward = backward
    return job


def left_by_one_rank(job):
    is_last = dist.get_rank() == dist.get_world_size() - 1
    job.after_step = lambda step, logger: step == 1 and is_last and logger.close()
    return job


def second_forward():
    """The root's parameters stay gathered after a forward pass, until the next backward pass."""
    job = fsdp2()

    def backward():
        loss_of(job.net).backward()
        loss_of(job.net)

    job.backward = backward
    return job


def pipeline(same_names=False):
    rank = dist.get_rank()
    net = model()[2:] if rank else model()[:2]
    net = nn.Sequential(*net) if same_names else net
    stage = PipelineStage(net, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    if rank:
        return Job(net, lambda: schedule.step(target=torch.ones(6, 1)))
    return Job(net, lambda: schedule.step(torch.randn(6, 4)))


def hybrid_shard():
    return Job(shard(model(), square()))


def fsdp1_hybrid_shard():
    mesh, strategy = square(), ShardingStrategy.HYBRID_SHARD
    groups = mesh.get_group("inner"), mesh.get_group("outer")
    return Job(FullyShardedDataParallel(model(), groups, strategy, device_id=torch.device("cpu")))


def fsdp2_and_tensor_parallel():
    mesh = square()
    net = shard(split(model(), mesh["inner"]), mesh["outer"])
    return Job(net, data_seed=mesh["outer"].get_local_rank())


MERGE = {"all_ranks": True}
EVERYTHING = {"when": "backward", "weights": True, "updates": True, "guard": True}
# By group size, then by name: the job, the logger's options, and the ranks that attach.
RUNS = {
    2: {
        "ddp": (ddp, {}, None),
        "ddp_rank0": (ddp, {}, [0]),
        "ddp_rank1": (ddp, {}, [1]),
        "ddp_inner": (lambda: ddp(inner=True), {"activations": True, **EVERYTHING}, None),
        "ddp_all_ranks": (ddp, MERGE, None),
        "zero": (zero, {}, None),
        "zero_rank0": (zero, {}, [0]),
        "fsdp2": (fsdp2, MERGE, None),
        "fsdp2_root": (fsdp2_at_the_root, MERGE, None),
        "fsdp2_second_forward": (second_forward, MERGE, None),
        "fsdp2_bins": (fsdp2, {"bins": 9, **MERGE}, None),
        "fsdp2_everything": (fsdp2, {**EVERYTHING, **MERGE}, None),
        "fsdp2_shards": (fsdp2, {}, None),
        "fsdp2_rank0": (fsdp2, {}, [0]),
        "fsdp2_uneven": (uneven, MERGE, None),
        "fsdp2_nan": (nan_on_one_rank, {"guard": True, "every": 100, **MERGE}, None),
        "fsdp2_flush": (flushed_on_one_rank, {"every": 2, **MERGE}, None),
        "ddp_clipped": (lambda: clipped(ddp()), {"every": 100}, None),
        "fsdp2_clipped": (lambda: clipped(fsdp2()), {"every": 100, **MERGE}, None),
        "fsdp2_leaver": (lambda: left_by_one_rank(fsdp2()), {"every": 100, **MERGE}, None),
        "fsdp2_absentee": (fsdp2, {"trace": False, **MERGE}, [0]),
        "fsdp2_dead_writer": (fsdp2, MERGE, None),
        "tensor_parallel": (tensor_parallel, MERGE, None),
        "partial": (partial, {"tags": ["gradients", "gradlog"], **MERGE}, None),
        "partial_alone": (partial, {}, [0]),
        "pipeline": (pipeline, {}, None),
        "pipeline_all_ranks": (pipeline, MERGE, None),
        "pipeline_same_names": (lambda: pipeline(same_names=True), {}, None),
    },
    4: {
        "hybrid_shard": (hybrid_shard, MERGE, None),
        "fsdp1_hybrid_shard": (fsdp1_hybrid_shard, MERGE, None),
        "fsdp2_and_tensor_parallel": (fsdp2_and_tensor_parallel, {"bins": 9, **MERGE}, None),
        "two_dimensions_leaver": (
            lambda: left_by_one_rank(fsdp2_and_tensor_parallel()),
            {"trace": False, **MERGE},
            None,
        ),
    },
}


def whole_weights(net):
    if isinstance(net, FSDPModule):
        net.reshard()
    is_flat = isinstance(net, FullyShardedDataParallel)
    with net.summon_full_params(net, writeback=False) if is_flat else contextlib.nullcontext():
        return {
            name: (each.full_tensor() if isinstance(each, DTensor) else each).detach().clone()
            for name, each in net.named_parameters()
        }


def train(job, logger):
    optimizer = job.optimizer or sgd(job.net)
    torch.manual_seed(job.data_seed)
    history, last = [whole_weights(job.net)], Collectives()
    with logger.attach(job.attached or job.net) if logger else contextlib.nullcontext():
        if job.warm_up:
            job.warm_up(logger)
        for step in range(STEPS):
            with last if step == STEPS - 1 else contextlib.nullcontext():
                optimizer.zero_grad()
                job.backward() if job.backward else loss_of(job.net).backward()
                optimizer.step()
            history.append(whole_weights(job.net))
            if logger and job.after_step:
                job.after_step(step, logger)
    seen = {"history": history, "random": torch.get_rng_state(), "collectives": last.calls}
    return {**seen, "reported": job.reported}


def main():
    rank, size, directory = join()
    patience = rendezvous.PATIENCE_SECONDS
    for name, (make, options, attaching) in RUNS[size].items():
        set_aside_heap()
        bare = train(make(), None)
        rendezvous.PATIENCE_SECONDS = 1.0 if name == "fsdp2_absentee" else patience
        with caught_notices() as notices:
            logger = None
            if attaching is None or rank in attaching:
                writer = directory / name
                if name == "fsdp2_dead_writer":
                    writer = Nowhere(writer, OSError("the writer is closed"))
                logger = GradLogger(writer, **options)
            seen = train(make(), logger)
        torch.save({**seen, "bare": bare, "notices": notices}, directory / f"{name}.{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
