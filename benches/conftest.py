def pytest_configure(config):
    config.addinivalue_line("markers", "one_thread: requires one thread in every library")
    config.addinivalue_line("markers", "threaded: every library uses its default thread count")
