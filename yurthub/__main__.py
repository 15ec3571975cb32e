from yurthub.cli.main import main

raise SystemExit(main())
