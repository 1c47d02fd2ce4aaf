"""The code in the README, the manual and the docstrings."""

import doctest
import inspect
import re
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.models import pipelines
from tests.oracles import exact, relative_error

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
IMPORTS = {"jax": jax, "jnp": jnp, "jk": jk}
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jk, jk.models, jk.interop)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.fixture(autouse=True)
def generated_checkpoints(monkeypatch, tmp_path, tmp_path_factory):
    """They stand for those on the hub."""
    load = jk.models.load

    def load_generated(name, **options):
        if "/" not in name:
            return load(name, **options)
        folder = tmp_path_factory.mktemp("hub")
        if name.startswith("cross-encoder/"):
            return load(pipelines.write_scorer(folder, "old key"), **options)
        return load(pipelines.write_embedder(folder, "normalized"), **options)

    monkeypatch.setattr(jk.models, "load", load_generated)
    monkeypatch.chdir(tmp_path)


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run_page(page):
    """From top to bottom, and returns its variables."""
    variables = {"__name__": __name__} | ({} if page.name == "README.md" else IMPORTS)
    for number, code in enumerate(code_of(page), 1):
        exec(compile(code, f"{page.name}, block {number}", "exec"), variables)
    return variables


@pytest.mark.parametrize(
    "page", [p for p in PAGES if code_of(p) and p.stem != "libraries"], ids=lambda page: page.name
)
def test_a_page_runs_and_gives_finite_values(page):
    values = [
        x for x in run_page(page).values() if isinstance(x, jax.Array | jk.QArray | np.ndarray)
    ]
    floats = [x for x in values if jnp.issubdtype(x.dtype, jnp.floating)]
    assert floats and all(jnp.isfinite(exact(x)).all() for x in floats)


def test_other_libraries_get_the_values_of_their_own_layers():
    for library in ("flax", "equinox", "orbax.checkpoint", "flatbuffers"):
        pytest.importorskip(library)
    page = types.SimpleNamespace(**run_page(ROOT / "docs" / "libraries.md"))
    nnx, x = page.nnx, page.x

    page.attention.attention_fn = nnx.dot_product_attention
    expected = page.attention(x, mask=nnx.make_causal_mask(x[..., 0]))
    assert_allclose(page.attended, expected, atol=1e-5)

    expected = nnx.grad(lambda m: jnp.sin(m.norm(x + m.down(nnx.gelu(m.up(x))))).sum())(page.mlp)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, page.gradients, expected))) < 1e-4

    assert relative_error(page.y, jax.vmap(jax.vmap(page.floats))(x)) < 0.02

    assert page.restored.blocks[0].qkv.weight.dtype == jnp.int4
    assert_array_equal(exact(page.restored(page.ids)), exact(page.small(page.ids)))

    assert_array_equal(exact(page.hidden), exact(page.encode(page.leaves, page.ids, page.mask)))


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example_that_runs(name):
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, IMPORTS, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
