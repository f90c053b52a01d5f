from cowa_plugin.cli import main

raise SystemExit(main())
