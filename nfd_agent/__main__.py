from nfd_agent.cli import main

raise SystemExit(main())
