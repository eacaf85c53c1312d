"""The Python models that Triton runs. They can be imported only inside its Python backend."""
