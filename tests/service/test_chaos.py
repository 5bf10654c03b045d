from tests.chaos import ChaosTest


def test_every_job_survives_each_kind_of_fault_unchanged(cluster):
    chaos = ChaosTest(cluster)
    baseline = chaos.run(120)
    assert chaos.run(120, faults=4) == baseline
    assert chaos.seen["faults with jobs open"] == 4
    assert chaos.failovers()
