from tests.chaos import ChaosTest


def test_every_job_survives_each_kind_of_fault_unchanged(cluster):
    chaos = ChaosTest(cluster)
    baseline = chaos.run(140)
    assert chaos.run(140, rounds=1) == baseline
    assert chaos.seen["faults with jobs open"] == len(chaos.faults)
    assert chaos.seen["flood refused"]
    assert chaos.seen["jobs passed on"]
    assert chaos.failovers()
