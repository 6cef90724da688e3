"""Groups of ranked Ray actors, and the pool that shares the cluster's cores between them."""
