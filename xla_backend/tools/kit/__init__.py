"""The conformance kit behind `xla-backend check`.

This process makes the cases, splits failing batches, shrinks and reports. Only workers touch the backend.
"""
