"""The largest inputs that the package accepts, and the refusal past them."""

from dataclasses import dataclass

FEWEST_PEOPLE = 5
"""A level or a rate that rests on fewer rows could give a person away, so it is not stored."""

_IDENTIFIER = "An identifier, or a continuous value, passed as {} is the usual cause: {}."


@dataclass(frozen=True)
class Limit:
    """The most of something that is accepted, and what to do about more."""

    most: int
    unit: str
    advice: str

    def check(self, count: int, subject: str) -> None:
        """Refuse ``count`` past the limit; ``subject`` names the argument or column."""
        if count > self.most:
            raise ValueError(
                f"{subject} has {count:,} {self.unit}, past the limit of {self.most:,}. "
                f"{self.advice}"
            )


GROUPS = Limit(10_000, "groups", _IDENTIFIER.format("a sensitive column", "drop or bin it"))
STRATA = Limit(200, "strata", _IDENTIFIER.format("a control feature", "drop or bin it"))
PERIODS = Limit(120, "periods", "Pass dates, which are put into bins, or labels of longer periods.")
ESTIMATED_GROUPS = Limit(100, "groups", "Pass a column for each group, and merge the rare ones.")
SUBGROUPS = Limit(
    100_000,
    "subgroups",
    _IDENTIFIER.format(
        "a sensitive column", "drop or bin it, lower subgroup_depth or raise min_group_size"
    ),
)
LEVELS = Limit(
    50_000,
    "category levels",
    _IDENTIFIER.format("a categorical column", "drop it, or make it numeric"),
)
CLASSES = Limit(1_000, "classes", _IDENTIFIER.format("the labels", "pass the class of each row"))
MEMBERSHIPS = Limit(
    200_000_000,
    "possible memberships (distinct rows times sets of columns)",
    _IDENTIFIER.format("a sensitive column", "drop or bin it, or lower subgroup_depth"),
)
PATTERN_UNITS = Limit(
    20, "hidden units", "The exact constant tries every activation pattern: use 'tuned' instead."
)
SEARCH_COLUMNS = Limit(100, "columns", "Search the attributes that define groups of people.")
SEARCH_STEPS = Limit(
    4_000_000_000,
    "steps of exact search behind it",
    "Lower subgroup_depth, or raise min_group_size or size_weight, so that more is pruned.",
)
MOVABLE_CELLS = Limit(
    250_000_000,
    "cells that can move",
    "A witness holds them all: use fewer rows, or name the columns that move in feature_scale.",
)
TRANSPORT_ROWS = Limit(
    10_000, "rows", "Exact transport holds the distance of every pair of rows: lower max_rows."
)
PROFILE_COLUMNS = Limit(
    5_000, "movable columns", "Their covariance is factored: name fewer in a feature_scale dict."
)
EXPORTED_NOISE = Limit(
    100_000_000,
    "values of noise (n_samples times numeric columns)",
    "An ONNX file holds them all, and at most 2 GB: lower n_samples.",
)
EXPORTED_COLUMNS = Limit(
    2_000, "columns", "The export follows each of them through the steps and the estimator."
)
EXPORTED_LEVELS = Limit(
    100_000_000,
    "cells to follow (levels times the inputs of the estimator)",
    "Merge rare levels, for example with the encoder's min_frequency, or use a TargetEncoder.",
)
EXPLAINED_COLUMNS = Limit(
    1_000,
    "columns to explain",
    "The work grows with their square: explain a Pipeline that makes them from fewer raw columns.",
)
REFERENCE_CELLS = Limit(
    20_000_000, "cells", "The model scores a row for each of them: pass a sample of the rows."
)
