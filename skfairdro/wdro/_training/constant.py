from skfairdro.wdro._training.lipschitz import training_constant  # noqa: F401
