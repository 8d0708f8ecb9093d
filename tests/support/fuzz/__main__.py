from support.fuzz.run import main

main()
