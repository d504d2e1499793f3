cuda: 12.1
cudnn: none
libraries: [nvrtc]
packages: [numpy==1.26.4, six, idna]
apt: [hello]
