"""What is particular to programs from torch.export.save: their inputs, guards and files."""

import collections
import io
import itertools
import json
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from tests.support.architectures import TEXT, tiny, tokens
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.exporting import program_bytes, save_folder
from tests.support.modules import Lstm, Mlp, Tied
from tests.support.queues import enqueue
from tests.support.real_models import library
from tests.support.wire import outputs_of

ROWS = ({0: Dim.AUTO},)
Pair = collections.namedtuple("Pair", "first second")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


class Function(Mlp):
    """Runs `function(self, ...)`, under the names of its arguments."""

    def __init__(self, function):
        super().__init__()
        self.forward = function.__get__(self)


@pytest.fixture
def start(share, models, m):
    def start(module, *how, config="", **options):
        module = module if isinstance(module, nn.Module) else Function(module)
        file = program_bytes(module.eval(), *how, **options)
        save_folder(models / m, {"model.pt2": file, "torchd.yaml": config})
        return share()

    return start


def test_names_types_and_the_example_come_from_the_file(start, m):
    def forward(self, x, pair, *rest, options, scale=2, absent=None):
        total = self.first(x) * scale + pair.second.sum() + rest[0].sum() + options["bias"][0]
        return {"pair": Pair(total, x.shape[0]), "list": [x.long(), None, 0.5]}

    x, one = torch.randn(3, 4), torch.ones(8)
    keywords = {"options": {"bias": [one]}, "scale": 2, "absent": None}
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: Dim("rows")}
    daemon = start(forward, (x, Pair(one + 1, one + 2), one + 3), keywords, shapes)
    (method,) = daemon.ctl("describe", m)["methods"]
    names = ["x", "pair.first", "pair.second", "rest_0", "options.bias.0", "scale", "absent"]
    assert [each["name"] for each in method["inputs"]] == names
    assert (method["inputs"][0]["shape"], method["outputs"][0]["shape"]) == ([-1, 4], [-1, 8])
    assert method["outputs"][0]["example"]["shape"] == [3, 8]
    inputs = dict(zip(names, [x[:1], one, one, one, one], strict=False))
    expected = {"pair.first": Mlp().first(x[:1]) * 2 + 17, "pair.second": 1, "list.0": x[:1].long()}
    expected |= {"list.1": None, "list.2": 0.5}
    assert_close(daemon.predict(m, **inputs), expected)
    assert_close(daemon.predict(m, **inputs, scale=2), expected)
    with refused("INVALID_ARGUMENT", "input 'scale' is fixed in the program, as 2"):
        daemon.predict(m, **inputs, scale=3)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this PyTorch cannot export the check")
def test_the_example_is_the_warm_up_where_zeros_would_fail(start, m):
    def forward(self, x):
        torch._check(x.abs().sum().item() > 0)
        return self.first(x)

    daemon = start(forward, (torch.ones(2, 4),), None, ROWS)
    assert "1 layer in fp32" in daemon.ctl("describe", m)["optimization"]
    with refused("INVALID_ARGUMENT", "Runtime assertion failed"):
        daemon.predict(m, x=torch.zeros(1, 4))


def test_ranges_and_relations_are_checked(start, m):
    def forward(self, x, y):
        return x.repeat(2) + y[1:]

    size = Dim("size", min=3, max=50)
    daemon = start(forward, (torch.ones(4), torch.ones(9)), None, ({0: size}, {0: 2 * size + 1}))
    assert_close(
        daemon.predict(m, x=torch.ones(50), y=torch.ones(101))["output"], torch.full([100], 2.0)
    )
    for x, y, phrase in [
        (2, 5, "x.size(0) is 2, and the program was exported for at least 3"),
        (51, 103, "x.size(0) is 51, and the program was exported for at most 50"),
        (5, 12, "y.size(0) is 12, and the program was exported for 11 when x.size(0) is 5"),
    ]:
        with refused("INVALID_ARGUMENT", phrase):
            daemon.predict(m, x=torch.ones(x), y=torch.ones(y))


# Each holds for the example, where a is 12 and b is 5.
CONDITIONS = {
    "parity": lambda a, b: a % 2 == 0,
    "sum": lambda a, b: a + b < 20,
    "floor": lambda a, b: (b - a) // 3 != -1,
    "ratio": lambda a, b: a / b > 1.5,
    "power": lambda a, b: b**2 > a,
    "root": lambda a, b: torch.sym_int(a**0.5) == 3,
    "largest": lambda a, b: torch.sym_max(a, b) > 7,
    "either": lambda a, b: (a > 10) | (b > 10),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_a_request_that_takes_another_branch_is_refused(start, m, condition, strict):
    class Branches(nn.Module):
        def forward(self, x, parts):
            return x + parts["n"][0].sum() if condition(x.shape[0], parts["n"][0].shape[0]) else -x

    free = ({0: Dim.AUTO}, {"n": [{0: Dim.AUTO}]})
    daemon = start(Branches(), (torch.ones(12), {"n": [torch.ones(5)]}), None, free, strict=strict)
    for a, b in [(a, b) for a in (2, 3, 6, 9, 12, 17) for b in (2, 5, 8, 11)]:
        inputs = {"x": torch.ones(a), "parts.n.0": torch.ones(b)}
        if condition(a, b):
            assert_close(daemon.predict(m, **inputs)["output"], torch.full([a], 1.0 + b))
        else:
            with refused("INVALID_ARGUMENT", ".size(0) is ", "the program was exported for"):
                daemon.predict(m, **inputs)


def test_a_batch_does_not_let_a_request_past_a_guard(serve_busy, models, gate):
    def forward(self, x):
        return self.first(x) if x.shape[0] > 2 else -self.first(x)

    file = program_bytes(Function(forward), (torch.randn(3, 4),), None, ROWS)
    save_folder(models / "m", {"model.pt2": file})
    daemon = serve_busy(None, "batching: {max_size: 16}")
    (call,) = enqueue(daemon, [x := torch.randn(3, 4)])
    with refused("INVALID_ARGUMENT", "at least 3"):
        daemon.predict("m", x=x[:2])
    gate.open()
    assert_close(outputs_of(call.result())["output"], Mlp().first(x))


def numbers(self, x, count):
    rows = x.shape[0]
    return (
        x.flatten()[: rows * 3 // 2] / rows**0.5 + count % 3 - (-count) // 2,
        rows / 4,
        torch.full([], rows > count),
    )


def literals(self, x, count):
    flags = torch.full((x.shape[0],), True), torch.tensor([1, 2]) * 0.5, 2 / x.long().abs().add(1)
    return *flags, x.masked_fill(x > 0, -torch.inf), x.half() * count, x * (1 + 2j)


def values(self, x, count):
    chosen = x[x > 0]
    return chosen, x.new_ones((x > 0).sum().item()), torch.linalg.inv(x.T @ x + torch.eye(4))


def branches(self, x, count):
    y = torch.cond(x.sum() > 0, lambda a: self.first(a), lambda a: a.repeat(1, 2), (x,))
    steps, z = torch._higher_order_ops.while_loop(
        lambda i, a: i < x.abs().max() * 2, lambda i, a: (i + 1, a * 1.5), (torch.tensor(0), y)
    )
    return steps, z


def modes(self, x, count):
    with torch.enable_grad(), torch.autocast("cpu"):
        low = self.first(x)
        with torch.autocast("cpu", enabled=False):
            high = self.first(x)
    return low, high, self.first(x)


def writes(self, x, count):
    y = self.first(x)
    y[:, :2] += x[:, :2]
    y.view(-1)[::3] = 7
    x.mul_(2)
    return y, x, *y.split(3, dim=1)


def detaches(self, x, count):
    y = self.first(x)
    normed = nn.functional.instance_norm(y[None])  # with no statistics, and so not in train mode
    return y, y.detach().unsqueeze_(0), x @ self.first.weight.detach().t_(), normed


# PyTorch itself cannot decompose `modes`.
@pytest.mark.parametrize(
    ("function", "decompose"),
    [
        *itertools.product([numbers, literals, values, branches, writes, detaches], [False, True]),
        (modes, False),
    ],
)
def test_what_a_graph_can_hold(start, m, function, decompose):
    daemon = start(
        function, (torch.randn(4, 4), 5), None, ({0: Dim.AUTO}, Dim.AUTO), decompose=decompose
    )
    for rows, count, sign in [(3, 4, 1), (7, 9, -1)]:
        x = torch.randn(rows, 4) + sign
        answer = daemon.predict(m, x=x, count=count)
        assert_close(tuple(answer.values()), function(Mlp(), x.clone(), count))


def test_a_run_that_fails_under_autocast_leaves_it_off(start, m):
    def forward(self, x, index):
        y = self.first(x)
        with torch.autocast("cpu"):
            return y, self.first(x)[:, index]

    x = torch.randn(2, 4)
    daemon = start(forward, (x, torch.tensor([0])))
    for _ in range(4):  # to reach each worker
        with refused("INVALID_ARGUMENT", "out of bounds"):
            daemon.predict(m, x=x, index=torch.tensor([99]))
        assert_close(daemon.predict(m, x=x, index=torch.tensor([1]))["output.0"], Mlp().first(x))


def test_an_example_in_another_memory_order(start, m):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).reshape(-1, 3)

    x = torch.randn(2, 3, 4, 5)
    daemon = start(forward, (x.contiguous(memory_format=torch.channels_last),), decompose=True)
    assert_close(daemon.predict(m, x=x)["output"], forward(None, x))


class Delay(Mlp):
    """Its last step is a write that only the next run reads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(2, 4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = (x + self.last) @ self.first.weight.t()
        self.last.copy_(x + self.last)
        return y


@pytest.mark.parametrize("form", ["program", "decomposed", "script"])
def test_a_write_that_only_the_next_run_reads_is_kept(share, models, m, x, form):
    if form == "script":
        (models / m).mkdir()
        torch.jit.script(Delay().eval()).save(models / m / "model.pt")
    else:
        file = program_bytes(Delay().eval(), (x,), decompose=form == "decomposed")
        save_folder(models / m, {"model.pt2": file})
    stream, reference = share().stream(m), Delay()
    for _ in range(3):
        assert_close(stream.predict(x=x)["output"], reference(x))
    stream.close()


@pytest.mark.parametrize("cls", [Tied, Lstm])
def test_export_gives_a_program_with_the_pushed_weights(start, m, tmp_path, x, cls):
    daemon = start(cls(0), (x,))
    daemon.push(m, cls(1).state_dict())
    assert_close(daemon.predict(m, x=x)["output"], cls(1)(x))
    daemon.ctl("export", m, "--output", tmp_path / "out.pt2")
    assert_close(torch.export.load(tmp_path / "out.pt2").module()(x), cls(1)(x))


def test_a_weight_that_the_program_has_a_copy_of_cannot_change(start, m, x):
    class Listed(Mlp):
        def __init__(self, seed):
            super().__init__(seed)
            self.views = [self.first.weight.detach().t()]

        def forward(self, x):
            return self.first(x) + x @ self.views[0]

    daemon = start(Listed(0), (x,), config="checkpoint: {optional: ['second.*']}")
    with refused("INVALID_ARGUMENT", "changes 'first.weight', which", "has a copy of"):
        daemon.push(m, Listed(1).state_dict())


def test_a_table_cannot_grow(start, m, x):
    daemon = start(Tied(0), (x,), config="checkpoint: {resizable: ['*']}")
    with refused("INVALID_ARGUMENT", "sizes built into its code"):
        daemon.push(m, {"embedding.weight": torch.ones(12, 4)})


def test_an_adapter_answers_as_peft_does(start, m, tmp_path):
    model, inputs = tiny("BertModel", **TEXT), tokens(2, 7)
    daemon = start(model, (), inputs)
    peft = library("peft")
    tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    daemon.ctl("push", m, tmp_path / "adapter")
    assert_close(daemon.predict(m, **inputs), dict(tuned(**inputs)), atol=1e-4, rtol=1e-4)


def test_a_weight_that_is_used_outside_its_layer_takes_no_adapter(start, m, tmp_path, x):
    daemon = start(lambda self, x: self.first(x) + x @ self.first.weight.T, (x,))
    peft = library("peft")
    peft.get_peft_model(Mlp(), peft.LoraConfig(target_modules=["first"])).save_pretrained(
        tmp_path / "a"
    )
    assert "also uses outside the layer" in daemon.refusal("push", m, tmp_path / "a")


def edited(file, change, member="model.json"):
    """The archive with `change` applied to one member's JSON."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(file)) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith(member):
                change(parsed := json.loads(data))
                data = json.dumps(parsed)
            target.writestr(name, data)
    return result.getvalue()


def test_what_cannot_be_run_is_refused_at_load_by_name(serve, models, x):
    sound = program_bytes(Mlp(), (x,), None, ROWS)

    def node(**changes):
        return edited(sound, lambda p: p["graph_module"]["graph"]["nodes"][-1].update(changes))

    def weight(change):
        return edited(sound, lambda p: change(p["config"]["first.weight"]), "weights_config.json")

    def mapped(self, x):
        return torch._higher_order_ops.map(torch.sin, x)

    cases = {
        "schema version '9'": edited(sound, lambda p: p["schema_version"].update(major=9)),
        "does not record its guards": edited(sound, lambda p: p.pop("guards_code")),
        "unknown field 'preconditions'": edited(sound, lambda p: p.update(preconditions=["x"])),
        "cannot read '(' in the condition": edited(
            sound, lambda p: p.update(guards_code=["L['x'].stride()[0] == 4"])
        ),
        "a guard on 'y'": edited(sound, lambda p: p.update(guards_code=["L['y'].size()[0] > 1"])),
        "the operator 'aten.novel.default'": node(target="torch.ops.aten.novel.default"),
        "operator 'mine::fast', which is not registered": node(
            target="torch.ops.mine.fast.default"
        ),
        "the Python function 'os.system'": node(target="os.system"),
        "'input' of aten::linear is wrong": node(inputs=[]),
        "the program is damaged": node(outputs=3),
        "higher-order operator 'map_impl'": program_bytes(Function(mapped), (x,)),
        "tensor subclass": weight(lambda entry: entry.update(use_pickle=True)),
        "reaches outside": weight(lambda e: e["tensor_meta"].update(storage_offset={"as_int": 1})),
        "in train mode": program_bytes(nn.Sequential(nn.Dropout()), (x,)),
        "truncated": sound[:-200],
    }
    for i, file in enumerate(cases.values()):
        save_folder(models / f"m{i}", {"model.pt2": file})
    daemon = serve(ready=False)
    for i, phrase in enumerate(cases):
        problem = until(lambda: (info := daemon.info(f"m{i}")) and info.problem)  # noqa: B023
        assert phrase in problem
