from support.shell import temporary_working_directory  # noqa: F401
