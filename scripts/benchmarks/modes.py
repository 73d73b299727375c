def modes():
    return []


def commands():
    return []
