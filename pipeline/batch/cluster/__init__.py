"""`--scheduler`: the same trials on Dask workers, with no shared file system."""
