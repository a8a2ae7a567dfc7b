from nq.cli.main import main

main()
