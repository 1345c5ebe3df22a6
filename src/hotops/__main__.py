from hotops.cli.main import main

main()
