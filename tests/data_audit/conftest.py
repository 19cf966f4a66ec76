import pytest

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import run_audit


@pytest.fixture
def audit_data():
    """Return a function that reads and audits data. Its other keyword arguments are fields of `DataArguments`."""

    def read_and_audit(data, *, auto_split=False, corpus=None, **options):
        arguments = DataArguments(**options)
        return run_audit(DataReader(arguments).read(data, corpus=corpus), arguments, auto_split=auto_split)

    return read_and_audit
