"""For each built-in family, a function that saves a tiny checkpoint in a folder and returns transformers' model."""

from functools import partial

from tests.models import catalog, test_dense_families, tiny
from tests.moe import tiny as moe
from tests.oracle import save_random_model

SAVERS = {
    **{
        name: partial(save_random_model, model_type=name, **settings)
        for name, settings in (test_dense_families.FAMILIES | moe.FAMILIES).items()
    },
    **{name: partial(tiny.save_family, family=name) for name in tiny.FAMILIES},
    **{name: partial(catalog.save_tiny, family=name) for name in catalog.FAMILIES},
}
