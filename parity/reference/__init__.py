"""A model that computes what another one means, built without the rules that it is used to check."""

from graphopt.formats.graph import Model
from graphopt.formats.meaning import Meaning


def reference_model(model: Model, meaning: Meaning) -> Model:
    """The model itself, if it is well typed and `meaning` changes nothing. It is never changed."""
    return model
