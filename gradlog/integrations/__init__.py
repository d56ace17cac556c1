"""Callbacks for trainer libraries. Each adds only the trainer's step, writer and rank.

Import the one you need, as in `from gradlog.integrations.lightning import GradlogCallback`.
"""
