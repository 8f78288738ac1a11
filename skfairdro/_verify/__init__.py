"""The verifier: what a fitted model can output on a region around each row."""

from skfairdro._verify.boxes.trees import READERS, read_ensemble
from skfairdro._verify.network.circuit import build_circuit, fold
from skfairdro._verify.network.ellipsoids import fast_constant, product_constant
from skfairdro._verify.network.lipschitz import METHODS
from skfairdro._verify.readers.estimators import class_logits
from skfairdro._verify.readers.modules import Uncertifiable, read_module
from skfairdro._verify.trees.nodes import Nodes, joined

__all__ = [
    "METHODS",
    "READERS",
    "Nodes",
    "Uncertifiable",
    "build_circuit",
    "class_logits",
    "fast_constant",
    "fold",
    "joined",
    "product_constant",
    "read_ensemble",
    "read_module",
]
