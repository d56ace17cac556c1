import pytest

from gradlog import doctor
from gradlog.kernels.pytorch import kernels


@pytest.fixture
def unchosen(monkeypatch):
    """No kernel is named or chosen yet, and `gradlog doctor` times only its first size."""
    monkeypatch.delenv("GRADLOG_KERNEL", raising=False)
    monkeypatch.setattr(doctor, "SIZES", doctor.SIZES[:1])
    kernels.chooser.forget()
    yield
    kernels.chooser.forget()
