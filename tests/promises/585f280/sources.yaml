cuda: 12.1
cudnn: none
libraries: []
packages: [six==1.17.0, docopt==0.6.2, ./helper]
env: {MODE: fast}
