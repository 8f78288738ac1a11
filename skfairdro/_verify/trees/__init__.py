"""Trees and their ensembles: a reader for each library, and the leaves that boxes reach."""
