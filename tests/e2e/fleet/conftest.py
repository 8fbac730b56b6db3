import pytest

from harness.fleet import Fleet


@pytest.fixture
def make_fleet(make_stowage, new_folder, cleanup):
    """make_fleet(count, *upstreams, peers={...}, **config)"""
    def make(count, *upstreams, **options):
        fleet = Fleet(make_stowage, new_folder("fleet"), count, *upstreams, **options)
        cleanup.callback(fleet.close)
        return fleet

    return make
