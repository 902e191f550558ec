from gradebook.stats import mean, median


def report(grades):
    return {"count": len(grades), "mean": mean(grades), "median": median(grades)}
