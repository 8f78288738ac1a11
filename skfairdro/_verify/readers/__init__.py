"""Reading fitted models into stages: by exact type, and never from a list of children."""
