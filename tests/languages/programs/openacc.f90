! Takes an array of so many MiB to the card and back, and prints its sum and the card's free MiB.
program round_trip
  use openacc
  implicit none
  integer, allocatable :: values(:)
  character(20) :: argument
  integer :: mebibytes

  call get_command_argument(1, argument)
  read (argument, *) mebibytes
  allocate (values(mebibytes * 2**18), source=1)
  !$acc enter data copyin(values)
  if (acc_get_device_type() == acc_device_nvidia) then
    values = 0
    !$acc update self(values) async(1)
    !$acc wait(1)
    print '(i0, " on the GPU, with ", i0, " MiB free")', sum(values) / 2**18, &
      acc_get_property(0, acc_device_nvidia, acc_property_free_memory) / 2**20
  else
    print '(i0, " on the CPU")', sum(values) / 2**18
  end if
  !$acc exit data delete(values)
end program
