from support.programs.run import main

main()
