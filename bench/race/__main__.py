from .launch import relaunch

relaunch()

from .race import main  # noqa: E402

main()
