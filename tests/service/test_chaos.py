from tests.chaos import Storm


def test_every_job_survives_each_kind_of_fault_unchanged(cluster):
    storm = Storm(cluster)
    calm = storm.run(120)
    assert storm.run(120, faults=4) == calm
    assert storm.seen["faults with jobs open"] == 4
    assert storm.takeovers()
