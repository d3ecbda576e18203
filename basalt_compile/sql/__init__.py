"""Training from PostgreSQL or SQLite, and a registry of models in either."""

from basalt_compile.sql.registry import ModelVersion, Registry
from basalt_compile.sql.streaming import batches

__all__ = ["ModelVersion", "Registry", "batches"]
