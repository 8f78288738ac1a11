"""The worst error and gap when the mix of people changes, for ``worst_case_mix`` and its scorer."""
