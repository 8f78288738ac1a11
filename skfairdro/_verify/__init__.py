"""The verifier: what a fitted model can output on a region around each row.

It knows nothing of losses, budgets or groups. Other packages use only the names below.
"""

from skfairdro._verify.balls.view import ModelView, Objective
from skfairdro._verify.boxes.boxes import BoxBounds, Boxes, BoxProver, whole_domain
from skfairdro._verify.boxes.search import (
    Allowance,
    Goal,
    Splitting,
    search,
    strongest,
    trial_points,
)
from skfairdro._verify.lipschitz.constants import METHODS
from skfairdro._verify.lipschitz.multipliers import fast_constant, product_constant
from skfairdro._verify.model import OpenedModel, StagedModel, Uncertifiable
from skfairdro._verify.monotone import SignReader, swept_scores
from skfairdro._verify.network import stages
from skfairdro._verify.network.curves import Curve
from skfairdro._verify.network.stages import build_circuit, fold
from skfairdro._verify.provers import box_prover, view_model, without_reading
from skfairdro._verify.readers import read_ensemble, read_model
from skfairdro._verify.readers.estimators import class_logits
from skfairdro._verify.readers.modules import as_relu_layers, read_module
from skfairdro._verify.readers.nets import read_own_module
from skfairdro._verify.trees import ensemble
from skfairdro._verify.trees.ensemble import Ensemble, Nodes
from skfairdro._verify.trees.grid import Crossings

__all__ = [
    "METHODS",
    "Allowance",
    "BoxBounds",
    "BoxProver",
    "Boxes",
    "Crossings",
    "Curve",
    "Ensemble",
    "Goal",
    "ModelView",
    "Nodes",
    "Objective",
    "OpenedModel",
    "SignReader",
    "Splitting",
    "StagedModel",
    "Uncertifiable",
    "as_relu_layers",
    "box_prover",
    "build_circuit",
    "class_logits",
    "ensemble",
    "fast_constant",
    "fold",
    "product_constant",
    "read_ensemble",
    "read_model",
    "read_module",
    "read_own_module",
    "search",
    "stages",
    "strongest",
    "swept_scores",
    "trial_points",
    "view_model",
    "whole_domain",
    "without_reading",
]
