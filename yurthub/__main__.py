from yurthub.cli import main

raise SystemExit(main())
