/* A program on the installed libtdict-mpi, in both C and C++. */
#include <stdio.h>
#include <tdict/mpi.h>

int main(void)
{
    tdict_mpi *mpi = NULL;
    tdict *td = NULL;
    MPI_Init(NULL, NULL);
    bool failed = tdict_mpi_new(MPI_COMM_WORLD, &mpi) || tdict_new(TDICT_SHAPE(1), &td) ||
                  tdict_add(td, TDICT_KEY("total"), TDICT_FLOAT32, TDICT_NO_DIMS) ||
                  tdict_fill_(td, TDICT_ROOT, tdict_real(1.5)) ||
                  tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_SUM);
    if (failed)
        puts(tdict_last_error());
    else
        printf("total = %g\n", *(const float *)tdict_data(td, TDICT_KEY("total"), TDICT_FLOAT32));
    tdict_release(td);
    tdict_mpi_release(mpi);
    MPI_Finalize();
    return failed;
}
