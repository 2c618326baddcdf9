"""The value types and limits that the operations, their references and the kernels share."""
