"""Which lines are model code. In each case, those that end in `# model`."""

import textwrap

import pytest

from pytest_graphsnap.cov.analysis import analyse

CASES = {
    "imports, definitions and constructors": '''
        import torch
        TABLE = torch.ones(2)

        class Net(torch.nn.Module):
            size = 2

            def __init__(self, wide):
                if wide:
                    self.size = 4

            @torch.no_grad()
            def forward(self, x):
                """A docstring."""
                import math
                return torch.add(  # model
                    x, math.pi
                )
    ''',
    "what only a constructor calls": """
        import torch

        def table(n):
            return torch.arange(width(n))

        def width(n):
            return 2 * n

        def shared(n):
            return n + 1  # model

        class Net(torch.nn.Module):
            def __init__(self):
                self.table, self.n = table(2), shared(2)
                self.apply(self.fill)
                make = self.frequencies
                self.angles = make(2)

            def frequencies(self, n):
                return torch.ones(n)

            def fill(self, module):
                torch.nn.init.zeros_(module.weight)

            def forward(self, x):
                return shared(x)  # model
    """,
    "what a constructor chooses for later": """
        import torch

        def unfused(q):
            return q @ q.mT  # model

        def in_a_lambda(q):
            return q * 2  # model

        def through_a_name(q):
            return q * 3  # model

        def factory(scale):
            square = scale * scale
            def attend(q):
                return q * square  # model
            return attend

        class Net(torch.nn.Module):
            def __init__(self, fused):
                self.attend = factory(2) if fused else unfused
                self.other = lambda q: in_a_lambda(q)
                third = through_a_name
                self.third, self.sample = third, third(1)
    """,
    "loading, describing, getting and setting": """
        import torch

        class Net(torch.nn.Module):
            def reset_parameters(self):
                self.weight.zero_()

            def _load_from_state_dict(self, state):
                state.pop("old")

            def extra_repr(self):
                return str(self.size)

            def to(self, device):
                return super().to(device)

            def get_embeddings(self):
                return self.embed

            def set_embeddings(self, value):
                self.embed = value

            def forward(self, x):
                return x.to("cpu")  # model
    """,
    "methods and functions that no forward calls": """
        import torch

        def loss(y):
            return y.mean()  # model

        class Net(torch.nn.Module):
            def generate(self, x):
                return self(x).argmax()  # model

        class Twice(torch.autograd.Function):
            def backward(ctx, grad):
                return 2 * grad  # model
    """,
    "factories, downloads and conversions": """
        import torch

        def download(url):
            return urlopen(url.split("?")[0]).read()

        def resized(table):
            return F.interpolate(table, 2)

        def adapt(state_dict):
            return {key: resized(value).flatten() for key, value in state_dict.items()}

        def build(kind, url, convert):
            model = kind(2)
            model.load_state_dict(convert(torch.load(download(url))))
            return model

        def swish(x):
            return x * x.sigmoid()  # model

        def widths(base):
            return [max(8, base * n) for n in (1, 2)]

        def tiny(**options):
            return Net(widths(4), act=swish, **options)

        def pretrained():
            return build(tiny, "weights", convert=adapt)

        class Net(torch.nn.Module):
            def __init__(self):
                self.encoder = torch.nn.Linear(2, 2)

            def no_weight_decay(self):
                return {name for name, _ in self.named_parameters()}

            def reset_classifier(self):
                self.weight = self.weight.mean(0)

            def init_cache(self, x):
                return x.new_zeros(2)  # model

            def features(self, x):
                return self.encoder(x)  # model

            def embed(self, x):
                return self.features(x)  # model

            def forward(self, x):
                return self.init_cache(x)  # model

        def sample(model, x):
            return model(x)  # model
    """,
    "names that only look like those of set-up": """
        import torch

        class Trainer:
            def __init__(self, tokenizer):
                self.start = tokenizer.encode("")

            def train(self, batch):
                self.loss(batch).backward()  # model

            def loss(self, batch):
                return batch.mean()  # model

        class Net(torch.nn.Module):
            def encode(self, x):
                return x.exp()  # model

            def pretrained_features(self, x):
                return x.log()  # model
    """,
    "checks and messages": """
        import torch

        def forward(x, mode):
            assert x.ndim == 2
            if x is None:
                message = "no input"
                raise ValueError(message)
            if mode == "old":
                logger.warning_once("old")
                warnings.warn("old")
            try:  # model
                x = x.float()  # model
            except TypeError:
                x = None
                raise
            except KeyError:
                x = x.double()  # model
            if mode == "debug":  # pragma: no cover
                x = x + 1
            match mode:  # model
                case "twice":
                    x = 2 * x  # model
            if mode == "sum":  # model
                return x.sum()  # model
            raise NotImplementedError
    """,
    "a file without torch": {
        "tokenizer.py": """
            class Tokenizer:
                @property
                def size(self):
                    return len(self.words)

                def __call__(self, text):
                    return text.split()
        """,
        "functions.py": """
            def flip(x):
                return x.flip(-1)  # model

            def swish(x):
                return x * x.sigmoid()  # model

            class Head(Base):
                def forward(self, x):
                    return x  # model
        """,
        "net.py": """
            import torch

            ACTIVATIONS = {"swish": swish}

            def forward(config, x):
                return flip(x) * config.size  # model
        """,
    },
}


def written(folder, texts):
    files = {str(folder / name): textwrap.dedent(text) for name, text in texts.items()}
    for name, text in files.items():
        (folder / name).write_text(text)
    return files


@pytest.mark.parametrize("case", CASES)
def test_the_lines_of_model_code(tmp_path, case):
    texts = CASES[case]
    files = written(tmp_path, texts if isinstance(texts, dict) else {"net.py": texts})
    found, _ = analyse(files, ())
    for name, text in files.items():
        marked = [n for n, line in enumerate(text.split("\n"), 1) if line.endswith("# model")]
        assert list(found[name].statements if name in found else ()) == marked


def test_a_function_that_a_snapshot_ran_is_model_code_wherever_it_is(tmp_path):
    text = "def size(n):\n    if n:\n        return max(\n            n, 2)\n    return 1\n"
    (file,) = written(tmp_path, {"config.py": text})
    assert analyse([file], ()) == ({}, [])
    lines = analyse([file], [(file, 2), (file, 4)])[0][file]
    assert (lines.statements, lines.missing) == ((2, 3, 5), {5})
