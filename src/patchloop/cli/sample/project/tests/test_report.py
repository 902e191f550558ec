from gradebook.report import report


def test_report():
    assert report([5, 1, 3]) == {"count": 3, "mean": 3, "median": 3}
