"""Reading a module that has a ``forward`` of its own.

One call is traced, and its operations become stages. That call stands for all others if nothing
but the module's constants can steer it. ``reach`` shows this for the Python code, which no trace
sees, and ``trace`` for what that code asks of tensors. Both refuse whatever they do not know.
"""
