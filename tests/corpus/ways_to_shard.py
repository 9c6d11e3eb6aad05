"""Ways to spread a model over ranks, each right and with a fault that training would not show.

A way is a function of a rank's copy of the model and of `wrong`. If it has a line that ends in
`# here`, the report has to show that line.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

DIM = 8
X = torch.randn(4, 6, DIM, generator=torch.Generator().manual_seed(0))
TOKENS = torch.arange(24).view(4, 6) * 5 % 12


@dataclass(frozen=True)
class Way:
    parallelize: object
    build: object
    #: What the report of the wrong one has to say.
    says: str
    inputs: tuple = (X,)
    backward: bool = True
    world_size: int = 2


WAYS = {}


def way(*args, **kwargs):
    def register(parallelize):
        WAYS[parallelize.__name__] = Way(parallelize, *args, **kwargs)
        return parallelize

    return register


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(DIM)
        self.up, self.down = nn.Linear(DIM, 2 * DIM), nn.Linear(2 * DIM, DIM)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        self.block(x).square().mean().backward()


class Step(Block):
    """Its call is a training step."""

    def forward(self, x):
        super().forward(x).square().mean().backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)
        torch.optim.Adam(self.parameters(), lr=0.1).step()


class Attention(nn.Linear):
    def __init__(self):
        super().__init__(DIM, 3 * DIM)

    def forward(self, x):
        return F.scaled_dot_product_attention(*super().forward(x).chunk(3, -1), is_causal=True)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.weight = nn.Linear(DIM, 4), nn.Parameter(torch.randn(4, DIM, DIM))

    def forward(self, x):
        gate, choice = self.router(x).softmax(-1).max(-1)
        return gate[..., None] * torch.einsum("...i,...ij->...j", x, self.weight[choice])


class Tied(nn.Embedding):
    def __init__(self):
        super().__init__(12, DIM)

    def forward(self, tokens):
        (super().forward(tokens).tanh() @ self.weight.T).square().sum().backward()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(12, DIM), nn.Linear(DIM, 12, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.table(tokens).tanh())


class Sum(torch.autograd.Function):
    """Sums over the ranks, and hands each the whole gradient."""

    @staticmethod
    def forward(ctx, x):
        return summed(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def summed(x, group=None):
    dist.all_reduce(x := x.clone(), group=group)
    return x


def mine(x, dim=0):
    return x.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def whole(part, dim=0):
    return DTensor.from_local(part, mesh(), [Shard(dim)])


def sum_gradients(*parameters):
    for parameter in parameters:
        parameter.register_hook(summed)


@way(Block, "first differs at addmm, on rank 0")
def tensor_parallel_by_hand(model, wrong):
    """The shards are views, and the model keeps its whole weights."""
    up = [nn.Parameter(mine(weight.data)) for weight in model.up.parameters()]
    down = nn.Parameter(mine(model.down.weight.data, 1))
    sum_gradients(*model.norm.parameters())
    bias = model.down.bias

    def call(x):
        hidden = F.gelu(F.linear(model.norm(x), *up))
        part = F.linear(hidden, down, bias if wrong else None)  # here
        return x + Sum.apply(part) + (0 if wrong else bias)

    return call


@way(Block, "the gradient of norm.weight is a partial sum: its sum over the ranks is right")
def sequence_parallel_plan(model, wrong):
    plan = {
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    plan |= {} if wrong else {"norm": SequenceParallel()}
    parallelize_module(model, mesh(), plan)
    return lambda x: whole(model(mine(x, 1)), 1)  # here


@way(Block, "the gradient of norm.weight is 0.5 times the reference's, on ranks 0, 1")
def replicas_average_a_sum(model, wrong):
    replica = DistributedDataParallel(model)

    def call(x):
        part = replica(mine(x))
        if not wrong:
            part.register_hook(lambda gradient: gradient * dist.get_world_size())
        return whole(part)

    return call


@way(Loss, "is not averaged: its mean over the ranks is right", backward=False)
def replicas_that_accumulate(model, wrong):
    replica = DistributedDataParallel(model.block)

    def call(x):
        for at, batch in enumerate(mine(x).chunk(2)):
            with replica.no_sync() if at == 0 or wrong else nullcontext():
                (replica(batch).square().mean() / 2).backward()

    return call


@way(Step, "times the reference's, on ranks 0, 1, 2, 3", backward=False, world_size=4)
def hybrid_shards_on_a_square_mesh(model, wrong):
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for module in model.children():
        fully_shard(module, mesh=square)
    if wrong:
        model.up.set_gradient_divide_factor(2)
    return lambda x: model(mine(x))


@way(Step, "the update of up.weight", backward=False)
def sharded_optimizer_state(model, wrong):
    """Each rank steps its part of one flat, padded copy of the weights."""
    weights = list(model.parameters())
    part = nn.Parameter(
        mine(F.pad(nn.utils.parameters_to_vector(weights).detach(), (0, 6))).clone()
    )

    def call(x):
        Block.forward(model, mine(x)).square().mean().backward()
        for weight in weights:
            weight.grad = summed(weight.grad) / dist.get_world_size()
        nn.utils.clip_grad_norm_(weights, 0.01)
        part.grad = mine(F.pad(torch.cat([w.grad.flatten() for w in weights]), (0, 6)))
        torch.optim.Adam([part], lr=0.1).step()
        parts = [part.detach().clone() for _ in range(dist.get_world_size())]
        dist.all_gather(parts, part.detach())
        nn.utils.vector_to_parameters(torch.cat(parts[::-1] if wrong else parts), weights)

    return call


@way(Attention, "first differs at safe_softmax, on rank 1", backward=False)
def context_parallel_on_a_ring(model, wrong):
    def call(x):
        rank = dist.get_rank()
        query, *own = F.linear(mine(x, 1), model.weight, model.bias).chunk(3, -1)
        other = torch.empty_like(own := torch.stack(own))
        sends = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, other, 1 - rank)]
        for work in dist.batch_isend_irecv(sends):
            work.wait()
        key, value = torch.cat([other, own] if rank else [own, other], 2)
        mask = torch.ones(3, 6, dtype=torch.bool).tril(0 if wrong else 3 * rank)
        return whole(F.scaled_dot_product_attention(query, key, value, mask), 1)  # here

    return call


@way(Experts, "first differs at mul, on rank 0")
def expert_parallel(model, wrong):
    model.weight = nn.Parameter(mine(model.weight.data))
    sum_gradients(*model.router.parameters())

    def exchange(x, sent, received):
        out = x.new_empty(sum(received), *x.shape[1:])
        return differentiable.all_to_all_single(out, x, received, sent)

    def call(x):
        tokens = mine(x).flatten(0, 1)
        gate, choice = model.router(tokens).softmax(-1).max(-1)
        order, counts = choice.argsort(), (choice // 2).bincount(minlength=2)
        sizes = counts.tolist(), exchange(counts, [1, 1], [1, 1]).tolist()
        theirs, expert = exchange(tokens[order], *sizes), exchange(choice[order] % 2, *sizes)
        back = exchange(torch.einsum("ti,tij->tj", theirs, model.weight[expert]), *sizes[::-1])
        out = gate[:, None] * back[order if wrong else order.argsort()]  # here
        return whole(out.view_as(mine(x)))

    return call


@way(Head, "the gradient of head.weight is split between copies", inputs=(TOKENS,))
def vocabulary_parallel_plan(model, wrong):
    plan = {
        "table": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh(), plan)
    if not wrong:
        model.head.weight = model.table.weight
    return model


@way(Tied, "the gradient of weight is a partial sum", inputs=(TOKENS,), backward=False)
def pipeline_with_tied_ends(model, wrong):
    def call(tokens):
        if dist.get_rank() == 0:
            hidden = F.embedding(tokens, model.weight).tanh()
            dist.send(hidden.detach(), 1)
            dist.recv(gradient := torch.empty_like(hidden), 1)
            hidden.backward(gradient)
        else:
            dist.recv(hidden := torch.empty(*tokens.shape, DIM), 0)
            (hidden.requires_grad_() @ model.weight.T).square().sum().backward()
            dist.send(hidden.grad, 0)
        if not wrong:
            dist.all_reduce(model.weight.grad)

    return call


@way(lambda: nn.Sequential(Block(), Block()), "in another order", backward=False)
def pipeline_split_by_tracing(model, wrong):
    pipe = pipeline(model, (X[:2],), split_spec={"1": SplitPoint.BEGINNING})
    schedule = ScheduleGPipe(pipe.build_stage(dist.get_rank(), torch.device("cpu")), 2)

    def call(x):
        out = schedule.step() if dist.get_rank() else schedule.step(x.roll(2, 0) if wrong else x)
        dist.broadcast(out := torch.empty_like(x) if out is None else out.detach(), 1)
        return out

    return call
