"""`laplacian`, which carries a network's values forward together with their derivatives."""
