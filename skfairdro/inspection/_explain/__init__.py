"""Why a model scores a row as it does: reasons and scorecards."""
