"""Training on the servers against the same training in plain torch."""

import copy

import pytest
from support import together

import paramesh

torch = pytest.importorskip("torch")
pt = pytest.importorskip("paramesh.torch")
nn, optim = torch.nn, torch.optim

ROWS, DIM, STEPS = 40, 6, 100


class Model(nn.Module):
    def __init__(self, items, tags, dense):
        super().__init__()
        self.items, self.tags, self.dense = items, tags, dense

    def forward(self, items, tags, labels):
        features = torch.cat([self.items(items).mean(1), self.tags(tags)], 1)
        return nn.functional.mse_loss(self.dense(features).flatten(), labels)


def plain_model(sparse):
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(2 * DIM, 8), nn.Tanh(), nn.Linear(8, 1))
    return Model(nn.Embedding(ROWS, DIM, sparse=sparse), nn.EmbeddingBag(ROWS, DIM, mode="sum", sparse=sparse), dense)


def moved(job, plain):
    items = pt.Embedding.from_pretrained(job, "items", plain.items.weight)
    tags = pt.EmbeddingBag.from_pretrained(job, "tags", plain.tags.weight, mode="sum")
    return Model(items, tags, copy.deepcopy(plain.dense))


def batches(step, every_row=False):
    """Two for each step, with repeated ids."""
    random = torch.Generator().manual_seed(step)
    for _ in range(2):
        ids = torch.randint(ROWS, (2, 8, 6 if every_row else 3), generator=random)
        if every_row:
            ids.view(2, -1)[:, :ROWS] = torch.randperm(ROWS, generator=random)
        yield ids[0], ids[1], torch.randn(8, generator=random)


def clip_plain(model, max_norm):
    """torch's own function takes no sparse gradients."""
    norm = torch.cat([parameter.grad.to_dense().flatten() for parameter in model.parameters()]).norm()
    for parameter in model.parameters():
        parameter.grad *= (max_norm / (norm + 1e-6)).clamp(max=1)
    return norm


def train(model, optimizers, clip=None, every_row=False, share=slice(None), steps=range(STEPS)):
    schedulers = [optim.lr_scheduler.StepLR(optimizer, 25, 0.5) for optimizer in optimizers if clip]
    norms = []
    for step in steps:
        for batch in batches(step, every_row):
            model(*(part[share] for part in batch)).backward()
        if clip:
            norms.append(clip(model, 2.0))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
    return norms


def weights(model):
    tables = [
        table if isinstance(table, nn.Embedding | nn.EmbeddingBag) else table.to_torch()
        for table in (model.items, model.tags)
    ]
    return torch.cat([weight.detach().flatten() for part in [*tables, model.dense] for weight in part.parameters()])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


# Momentum and weight decay are lazy in a table, so they are torch's only if every row is in every step.
CASES = [
    ("SGD", {"lr": 0.05}, False),
    ("SGD", {"lr": 0.02, "momentum": 0.9}, True),
    ("SGD", {"lr": 0.02, "momentum": 0.8, "nesterov": True, "weight_decay": 0.01}, True),
    ("Adagrad", {}, False),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.01, "initial_accumulator_value": 0.1, "eps": 1e-6}, False),
    ("Adagrad", {"lr": 0.05, "weight_decay": 0.01}, True),
    ("Adam", {}, False),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-4}, False),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-12}, True),
    ("AdamW", {"lr": 0.01, "eps": 1e-12}, True),
]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(("name", "settings", "every_row"), CASES)
def test_100_steps_match_torch(job, name, settings, every_row):
    plain = plain_model(sparse=not every_row)
    first, model = weights(plain), moved(job, plain)
    for_tables = optim.SparseAdam if name == "Adam" and not every_row else getattr(optim, name)
    references = [
        for_tables([plain.items.weight, plain.tags.weight], **settings),
        getattr(optim, name)(plain.dense.parameters(), **settings),
    ]
    expected_norms = torch.stack(train(plain, references, clip_plain, every_row))
    norms = torch.stack(train(model, [getattr(pt, name)(model, **settings)], pt.clip_grad_norm_, every_row))

    assert_close(weights(model), weights(plain))
    torch.testing.assert_close(norms, expected_norms, rtol=1e-4, atol=0)
    assert norms.max() > 2 and (weights(model) - first).abs().max() > 0.01
    assert job.clock == STEPS


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "Adam", "AdamW", "FTRL"])
def test_two_workers_on_half_batches_match_one_on_whole_ones(job, pair, name):
    plain = plain_model(sparse=True)

    def work(job):
        model = moved(job, plain)
        train(model, [getattr(pt, name)(model, lr=0.01)], share=slice(job.rank, None, job.world_size))
        return weights(model)

    first, second = together(work, pair)
    assert torch.equal(first, second)
    assert_close(first, work(job))


def test_groups_and_several_optimizers_tick_once_an_iteration(job):
    plain = plain_model(sparse=False)
    model = moved(job, plain)
    groups = [{"params": model.items, "lr": 0.2}, {"params": [model.tags]}]
    # Both layers have a parameter that is named "weight".
    train(model, [pt.Adagrad(groups, lr=0.1), pt.Adam(model.dense[0]), pt.SGD(model.dense[2])], steps=range(10))
    references = [
        optim.Adagrad([{"params": plain.items.weight, "lr": 0.2}, {"params": plain.tags.weight}], lr=0.1),
        optim.Adam(plain.dense[0].parameters()),
        optim.SGD(plain.dense[2].parameters()),
    ]
    train(plain, references, steps=range(10))
    assert job.clock == 10
    assert_close(weights(model), weights(plain))


def test_a_gradient_scaler_that_skips_a_step_still_ticks(job):
    def run(model, optimizers, clip):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=3)
        for step in range(10):
            loss = model(*next(batches(step))) * (torch.inf if step in (2, 5) else 1)
            scaler.scale(loss).backward()
            if step % 2:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                clip(model, 0.5)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        return scaler.get_scale()

    plain = plain_model(sparse=False)
    model = moved(job, plain)
    scale = run(model, [pt.SGD([model.items, model.tags], lr=0.1), pt.SGD(model.dense, lr=0.1)], pt.clip_grad_norm_)
    assert job.clock == 10
    assert scale == run(plain, [optim.SGD(plain.parameters(), lr=0.1)], clip_plain)
    assert_close(weights(model), weights(plain))


@pytest.mark.parametrize("resume_first", [False, True])
def test_a_resumed_model_ends_with_the_same_bits(job, tmp_path, resume_first):
    plain = plain_model(sparse=True)
    model = moved(job, plain)
    optimizer = pt.Adam(model, lr=0.01)
    train(model, [optimizer], steps=range(5))
    optimizer.param_groups[0]["lr"] = 0.02
    job.save(tmp_path, state=optimizer.state_dict())
    train(model, [optimizer], steps=range(5, 10))

    with paramesh.local(servers=3, partitions=8) as other:
        resumed = resume_first and other.resume(tmp_path)
        again = moved(other, plain)
        optimizer = pt.Adam(again, lr=0.01)
        optimizer.load_state_dict((resumed or other.resume(tmp_path)).state)
        train(again, [optimizer], steps=range(other.clock, 10))
        assert torch.equal(weights(again), weights(model))


BAGS = [
    ({"mode": mode, "padding_idx": padding, "include_last_offset": last}, weighted)
    for mode, weighted in [("sum", False), ("sum", True), ("mean", False), ("max", False)]
    for padding, last in [(None, False), (3, True), (-1, False)]
]


def test_bags_with_too_many_ids_for_a_sparse_gradient_match_torch(job):
    torch.manual_seed(0)
    plain = nn.EmbeddingBag.from_pretrained(torch.randn(500, 64), freeze=False)
    bag, ids = pt.EmbeddingBag.from_pretrained(job, "bag", plain.weight), torch.randint(500, (400, 50))
    for module, optimizer in [(bag, pt.SGD(bag, lr=1)), (plain, optim.SGD(plain.parameters(), lr=1))]:
        module(ids).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(bag.to_torch().weight, plain.weight)


@pytest.mark.parametrize(("settings", "weighted"), BAGS)
def test_a_bag_matches_torch_forward_and_backward(job, settings, weighted):
    torch.manual_seed(0)
    plain = nn.EmbeddingBag.from_pretrained(torch.randn(10, DIM), freeze=False, **settings)
    bag = pt.EmbeddingBag.from_pretrained(job, "bag", plain.weight, **settings)
    ids, offsets = torch.tensor([3, 1, 1, 9, 3, 3, 4, 9]), torch.tensor([0, 0, 4, 6, 8])
    results = []
    for module, optimizer in [(bag, pt.SGD(bag, lr=1)), (plain, optim.SGD(plain.parameters(), lr=1))]:
        scales = torch.linspace(1, 2, 8, requires_grad=True) if weighted else None
        square = module(ids.view(2, 4).int(), per_sample_weights=scales.view(2, 4) if weighted else None)
        out = torch.cat([module(ids, offsets, scales), square])
        out.square().sum().backward()
        optimizer.step()
        results.append([out, scales.grad if weighted else None])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(bag.to_torch().weight, plain.weight)
    torch.testing.assert_close(bag.to_torch()(ids, offsets), plain(ids, offsets))
